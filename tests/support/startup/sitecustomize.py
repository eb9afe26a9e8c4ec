"""Start-up code for every Python subprocess of a test. The tests put this directory on PYTHONPATH."""

import os

from import_hook import register_fake_encoder

register_fake_encoder()
if "FAULT_DIRECTORY" in os.environ:
    import fault_injection

    fault_injection.install_audit_hook()
