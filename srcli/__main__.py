"""The entry point of `python -m srcli`."""

from srcli.cli.main import main, run_program

# `runpy.run_module` runs this file inside another program, which must outlive it.
run_program() if __name__ == "__main__" else main()
