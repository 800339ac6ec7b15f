from fnopt.cli import run

run()
