"""Starts the server as a user would, in a process of its own."""

import contextlib
import re
import signal
import subprocess
import tempfile


@contextlib.contextmanager
def served(python, *flags, **popen_options):
    """Yields the URL of a free port that it serves on, and at the end checks that Ctrl-C stops it quietly."""
    command = [str(python), "-m", "specjax.serve", "--port", "0", *map(str, flags)]
    with tempfile.TemporaryFile("w+") as log:

        def stderr():
            log.seek(0)
            return log.read()

        # A shell starts background jobs with Ctrl-C ignored, and a child inherits that unless it is handled here.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, **popen_options)
        signal.signal(signal.SIGINT, previous)
        try:
            url = re.search(r"http://\S+:\d+", process.stdout.readline())
            assert url, stderr()
            yield url[0]
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130, stderr()
            assert "Traceback" not in stderr()
        finally:
            process.kill()
            process.communicate()
