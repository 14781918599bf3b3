"""From another framework's model to the IR, one package a framework."""
