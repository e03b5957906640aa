"""The Sphinx configuration of `make docs`. It generates the reference for the commands from their options."""

import re
from pathlib import Path

import srcli
from srcli.cli.commands import describe_option, get_command_options, get_flags
from srcli.cli.main import COMMANDS

project = "srcli"
release = srcli.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4
# Smart quotes would turn the two hyphens of a flag into a dash.
smartquotes = False
default_role = "literal"
maximum_signature_line_length = 100
napoleon_use_ivar = True


def format_command(name, function):
    """Return the Markdown section for the command `name`, whose options `function` declares."""
    specs = get_command_options(function)
    summary = function.__doc__.partition("\n")[0]
    lines = [f"## srcli {name}", "", f"{summary} In Python: {{func}}`srcli.{function.__name__}`.", ""]
    lines += ["| Option | Default | Description |", "| --- | --- | --- |"]
    for spec in specs:
        usage = " ".join(filter(None, (", ".join(get_flags(spec)), spec.option.metavar)))
        default = f"`{spec.default}`" if type(spec.default) in (str, int, float) else ""
        description = re.sub(r"(?<![\w`])--[a-z-]+", r"`\g<0>`", describe_option(spec, specs))
        lines.append(f"| `{usage}` | {default} | {description} |")
    return "\n".join(lines)


def generate_content(app, page_name, source):
    """Extend `source` for two values of `page_name`: the README opens `index`, and `commands` lists each command."""
    if page_name == "index":
        readme = Path(app.srcdir, "..", "README.md").read_text(encoding="utf-8")
        # The README's relative links start one directory up.
        source[0] = re.sub(r"\]\((?!\w+:|#)", "](../", readme) + "\n" + source[0]
    if page_name == "commands":
        source[0] += "".join(f"\n\n{format_command(name, function)}" for name, (function, _) in COMMANDS.items())


def setup(app):
    """Register the generator with the Sphinx application `app`."""
    app.connect("source-read", generate_content)
