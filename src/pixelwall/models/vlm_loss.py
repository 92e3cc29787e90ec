from typing import Any

TextLoss = Any
load_text_loss: Any = None
