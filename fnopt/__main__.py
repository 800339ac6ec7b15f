from fnopt.cli import console_script

console_script()
