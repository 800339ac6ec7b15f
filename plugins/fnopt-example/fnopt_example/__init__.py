"""An example of a plugin for fnopt: a pass, a rule and a host kernel."""
