"""How each family of models marks its reasoning and its calls. The gateway and the engine share this."""
