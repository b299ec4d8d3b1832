from tests.deepseek_v4.conftest import tiny_v4  # noqa: F401
from tests.kernels.conftest import compiling, interpreted  # noqa: F401
from tests.speculation.conftest import with_head  # noqa: F401
