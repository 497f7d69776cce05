from tests.torch.conftest import no_fallbacks  # noqa: F401
