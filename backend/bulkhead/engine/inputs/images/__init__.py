"""From the images of a request to tiles of pixels, and to the tokens that stand for them in its prompt."""
