"""How a folder from `export_standalone`, and each of its models, is recognised."""

import re

from trainmod.io.atomic import FolderKind

DESCRIPTION = "trainmod.json"
# What belongs to such a folder. Anything else in one is the user's.
FILES = re.compile(
    r"(train|evaluate|predict(_[\w.-]+)?)\.(onnx|pte)|weights\.(data|ptd)|state\.bin|trainmod\.json"
)
KIND = FolderKind("standalone export", DESCRIPTION, FILES)

# Each model's last bytes. To ONNX they are the field `doc_string`, and a flatbuffer ignores them.
ENDING = b"\x32\x1ba trainmod standalone model"
