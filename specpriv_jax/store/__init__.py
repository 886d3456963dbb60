"""The folder of a run. It knows no kind of encoder, task model or release."""
