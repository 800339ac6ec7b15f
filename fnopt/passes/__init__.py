"""The built-in passes, and the means to make passes. Each reaches the registry as a third party's would."""
