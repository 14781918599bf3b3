"""What every backend must do, tested through the public interface alone.

Only `models.py` and `oracle.py` import torch. They export small models and write PyTorch's answers
to a folder; the tests read that folder, so they also run where torch is not installed:

    pytest tests/conformance --backend=onnxruntime --recordings=FOLDER   # with torch, then without
"""

import pytest

pytest.register_assert_rewrite("tests.conformance.checks")
