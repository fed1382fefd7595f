import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from resolvent.backend.signals import has_default_sigint_handler, override_sigint_handler


def test_handler_is_restored_after_an_exception():
    with pytest.raises(ZeroDivisionError), override_sigint_handler(signal.SIG_IGN):
        assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
        raise ZeroDivisionError
    assert has_default_sigint_handler()


def test_override_has_no_effect_outside_the_main_thread():
    def is_default_inside_override():
        with override_sigint_handler(signal.SIG_IGN):
            return has_default_sigint_handler()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_default_inside_override).result()
