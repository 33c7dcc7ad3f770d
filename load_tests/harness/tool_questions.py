"""Thirty simple questions, each with the one call that answers it. Written and labelled by a model."""

from typing import Any, NamedTuple


class Question(NamedTuple):
    tools: list[dict[str, Any]]
    text: str
    name: str
    arguments: dict[str, Any]
    result: str
    """What the function returns, for the second turn."""


def tool(name: str, description: str, /, **parameters: tuple[str, str]) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": text} for key, (kind, text) in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


_TRAVEL = [
    tool("get_weather", "Gives the current weather in a city.", city=("string", "The city's name.")),
    tool(
        "convert_currency",
        "Converts an amount of money.",
        amount=("number", "How much."),
        source=("string", "The code of the currency to convert from."),
        target=("string", "The code of the currency to convert to."),
    ),
    tool("flight_status", "Tells whether a flight is on time.", flight=("string", "The flight number.")),
]
_HOME = [
    tool("set_timer", "Starts a countdown.", minutes=("integer", "Its length in minutes.")),
    tool(
        "switch_light",
        "Turns a room's light on or off.",
        room=("string", "The room."),
        on=("boolean", "True for on, false for off."),
    ),
    tool("play_music", "Plays songs by an artist.", artist=("string", "The artist's name.")),
    tool("battery_level", "Tells how full the home battery is."),
]
_SHOP = [
    tool("track_order", "Finds where an order is.", order_id=("integer", "The order's number.")),
    tool(
        "add_to_cart",
        "Puts a product into the cart.",
        sku=("string", "The product's code."),
        quantity=("integer", "How many."),
    ),
    tool("find_customer", "Looks a customer up by email address.", email=("string", "The address.")),
]


def _money(amount: float, source: str, target: str) -> dict[str, Any]:
    return {"amount": amount, "source": source, "target": target}


_ROWS: list[tuple[Any, ...]] = [
    (_TRAVEL, "What is the weather in Lisbon?", "get_weather", {"city": "Lisbon"}, "Sunny, 24 C"),
    (_TRAVEL, "Is it raining in Oslo right now?", "get_weather", {"city": "Oslo"}, '{"rain": true}'),
    (_TRAVEL, "Do I need a coat in Chicago today?", "get_weather", {"city": "Chicago"}, "Snow, -6 C"),
    (
        _TRAVEL,
        "Tell me how warm it is in Cape Town.",
        "get_weather",
        {"city": "Cape Town"},
        '{"celsius": 27}',
    ),
    (_TRAVEL, "Convert 100 USD to EUR.", "convert_currency", _money(100, "USD", "EUR"), "91.4"),
    (_TRAVEL, "How many JPY do I get for 25.5 GBP?", "convert_currency", _money(25.5, "GBP", "JPY"), "4896"),
    (_TRAVEL, "I have 80 CHF. What is that in CAD?", "convert_currency", _money(80, "CHF", "CAD"), "126.2"),
    (_TRAVEL, "Is flight LH400 on time?", "flight_status", {"flight": "LH400"}, "On time"),
    (_TRAVEL, "Check the status of BA117.", "flight_status", {"flight": "BA117"}, '{"delay_minutes": 35}'),
    (_TRAVEL, "My sister is on flight QF9. Will she be late?", "flight_status", {"flight": "QF9"}, "Landed"),
    (_HOME, "Set a timer for 12 minutes.", "set_timer", {"minutes": 12}, "Started"),
    (_HOME, "The eggs need seven minutes. Time them.", "set_timer", {"minutes": 7}, '{"ok": true}'),
    (_HOME, "Start a countdown of half an hour.", "set_timer", {"minutes": 30}, "Started"),
    (_HOME, "Turn on the kitchen light.", "switch_light", {"room": "kitchen", "on": True}, "Done"),
    (_HOME, "Switch off the light in the garage.", "switch_light", {"room": "garage", "on": False}, "Done"),
    (_HOME, "Lights on in the attic, please.", "switch_light", {"room": "attic", "on": True}, '{"on": true}'),
    (_HOME, "Play something by Nina Simone.", "play_music", {"artist": "Nina Simone"}, "Playing Sinnerman"),
    (_HOME, "I would like to hear Radiohead.", "play_music", {"artist": "Radiohead"}, "Playing Airbag"),
    (_HOME, "How full is the home battery?", "battery_level", {}, "64%"),
    (_HOME, "Check the battery level.", "battery_level", {}, '{"percent": 18}'),
    (_SHOP, "Where is order 48213?", "track_order", {"order_id": 48213}, "At the depot in Leeds"),
    (_SHOP, "Track order number 907.", "track_order", {"order_id": 907}, '{"status": "delivered"}'),
    (_SHOP, "My parcel has not come. The order is 5561.", "track_order", {"order_id": 5561}, "Due on Friday"),
    (_SHOP, "Has order 120034 shipped yet?", "track_order", {"order_id": 120034}, '{"shipped": false}'),
    (_SHOP, "Add 3 of product AB-12 to my cart.", "add_to_cart", {"sku": "AB-12", "quantity": 3}, "Added"),
    (_SHOP, "I want two units of X900.", "add_to_cart", {"sku": "X900", "quantity": 2}, '{"items": 2}'),
    (_SHOP, "Put one MUG-7 in the cart.", "add_to_cart", {"sku": "MUG-7", "quantity": 1}, "Out of stock"),
    (_SHOP, "Find the customer ana@example.com.", "find_customer", {"email": "ana@example.com"}, "Ana Reyes"),
    (
        _SHOP,
        "Who has the address t.ito@example.org?",
        "find_customer",
        {"email": "t.ito@example.org"},
        "Taro Ito",
    ),
    (_SHOP, "Is bo@example.net a customer of ours?", "find_customer", {"email": "bo@example.net"}, "null"),
]
QUESTIONS = [Question(*row) for row in _ROWS]
