"""`python -m numadeck.service`: the engine process."""

from numadeck.service.process import serve

serve()
