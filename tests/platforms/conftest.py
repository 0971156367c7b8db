import os

# `make test-platforms` sets this to the folder that install.sh has filled.
collect_ignore = [] if "PLAIT_EMULATORS" in os.environ else ["test_emulated.py", "test_wheels.py"]
