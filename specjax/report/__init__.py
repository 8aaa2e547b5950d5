"""`python -m specjax.report`: tries this machine's chip, and writes one small file that can be sent to the project."""
