"""Prints whether each document in a JSON list meets a schema, which must be valid itself."""

import json
import sys
from pathlib import Path

from jsonschema import Draft7Validator

schema, documents = (json.loads(Path(name).read_text()) for name in sys.argv[1:])
Draft7Validator.check_schema(schema)
print(json.dumps([Draft7Validator(schema).is_valid(document) for document in documents]))
