#!/usr/bin/env python3
"""Installs manual pages and shell completions generated from the --help text of each command.

Meson runs it as: from_help.py BOBBIN MANDIR DATADIR
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

OPTION = re.compile(r"^  (?:(-\w), )?(--[\w-]+)(?: (\S+))?\s+(.*(?:\n {8,}.*)*)", re.MULTILINE)
EXIT_STATUS = "0: success. 1: failure. 2: usage error. 75: temporary failure; retry later."


@dataclass
class Option:
    letter: str
    name: str
    argument: str
    help: str

    @property
    def spellings(self) -> list[str]:
        return [word for word in (self.letter, self.name) if word]

    @property
    def choices(self) -> list[str]:
        return self.argument.split("|") if "|" in self.argument else []

    @property
    def takes_path(self) -> bool:
        return bool(re.search("FILE|DIR|PATH|INPUT", self.argument))


@dataclass
class Command:
    name: str
    summary: str
    usage: str
    description: str
    options: list[Option]
    examples: str


def get_output(*argv: str) -> str:
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True).stdout


def parse_command(name: str, summary: str, text: str) -> Command:
    pattern = r"Usage: (.*?)\n\n(.*?)\n\n(?:Options|Commands):\n(.*?)\n\nExamples:\n(.*)"
    usage, description, table, examples = re.fullmatch(pattern, text, re.DOTALL).groups()
    options = [Option(*row[:3], " ".join(row[3].split())) for row in OPTION.findall(table)]
    return Command(name, summary, usage, description, options, examples)


def read_commands(bobbin: str) -> tuple[Command, list[Command]]:
    text = get_output(bobbin, "--help")
    table = text.split("Commands:\n")[1].split("\n\n")[0]
    return parse_command("", "A continuous profiler for Linux", text), [
        parse_command(name, summary, get_output(bobbin, name, "--help"))
        for name, summary in (line.split(None, 1) for line in table.splitlines())
        if name != "record" or os.path.exists(f"{bobbin}-record")
    ]


def escape_roff(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    return re.sub(r"^\.", r"\\&.", text, flags=re.MULTILINE)


def render_manual_page(
    command: Command, heading: str, entries: dict[str, str], version: str
) -> str:
    title = f"bobbin-{command.name}" if command.name else "bobbin"
    description = re.sub(
        r"^( +.*)$", r".br\n\1\n.br", escape_roff(command.description), flags=re.MULTILINE
    )
    lines = [
        f'.TH {title.upper()} 1 "" "{version}"',
        f".SH NAME\n{escape_roff(title)} \\- {escape_roff(command.summary)}",
        f".SH SYNOPSIS\n.nf\n{escape_roff(command.usage)}\n.fi",
        ".SH DESCRIPTION\n" + description.replace("\n\n", "\n.PP\n"),
        f".SH {heading}",
        *(
            f".TP\n\\fB{escape_roff(term)}\\fR\n{escape_roff(text)}"
            for term, text in entries.items()
        ),
        f".SH EXAMPLES\n.nf\n{escape_roff(command.examples)}.fi",
        f'.SH "EXIT STATUS"\n{EXIT_STATUS}',
    ]
    if command.name:
        lines.append('.SH "SEE ALSO"\n.BR bobbin (1)')
    return "\n".join(lines) + "\n"


def render_bash_completion(commands: list[Command]) -> str:
    values, names = [], []
    for command in commands:
        names.append(f"\t{command.name}:-*) words='{' '.join(o.name for o in command.options)}' ;;")
        for option in command.options:
            pattern = " | ".join(f"{command.name}:{word}" for word in option.spellings)
            if option.argument and not option.takes_path:
                words = " ".join(option.choices)
                values.append(f"\t{pattern}) words='{words}' && compopt +o default ;;")
    return "\n".join(
        [
            "_bobbin() {",
            "\tlocal words=",
            f"\t((COMP_CWORD == 1)) && words='{' '.join(c.name for c in commands)}'",
            "\tcase ${COMP_WORDS[1]}:$2 in",
            *names,
            "\tesac",
            "\tcase ${COMP_WORDS[1]}:$3 in",
            *values,
            "\tesac",
            '\tmapfile -t COMPREPLY < <(compgen -W "$words" -- "$2")',
            "}",
            "complete -o default -F _bobbin bobbin\n",
        ]
    )


def render_zsh_completion(commands: list[Command]) -> str:
    def escape_zsh(text: str) -> str:
        return re.sub(r"([\[\]:\\])", r"\\\1", text).replace("'", "'\\''")

    def format_option_spec(option: Option, word: str) -> str:
        action = "_files" if option.takes_path else f"({' '.join(option.choices)})"
        value = f":{escape_zsh(option.argument)}:{action}" if option.argument else ""
        return f"\t'*{word}[{escape_zsh(option.help)}]{value}' \\"

    listed = " ".join(f"'{c.name}:{escape_zsh(c.summary)}'" for c in commands)
    lines = [
        "#compdef bobbin",
        f"local -a commands=({listed})",
        "((CURRENT == 2)) && { _describe command commands; return }",
        "shift words && ((CURRENT--))",
        "case $words[1] in",
    ]
    for command in commands:
        lines.append(f"{command.name}) _arguments -S \\")
        lines += [format_option_spec(o, word) for o in command.options for word in o.spellings]
        lines.append("\t'*:file:_files' ;;")
    return "\n".join([*lines, "esac\n"])


def main(bobbin: str, mandir: str, datadir: str) -> None:
    top, commands = read_commands(bobbin)
    version = get_output(bobbin, "--version").strip()
    pages = {f"bobbin-{c.name}(1)": c.summary for c in commands}
    files = {
        f"{mandir}/man1/bobbin.1": render_manual_page(top, "COMMANDS", pages, version),
        f"{datadir}/bash-completion/completions/bobbin": render_bash_completion(commands),
        f"{datadir}/zsh/site-functions/_bobbin": render_zsh_completion(commands),
    }
    for command in commands:
        entries = {f"{', '.join(o.spellings)} {o.argument}": o.help for o in command.options}
        page = render_manual_page(command, "OPTIONS", entries, version)
        files[f"{mandir}/man1/bobbin-{command.name}.1"] = page

    os.umask(0o022)
    for name, text in files.items():
        installed = Path(os.environ["MESON_INSTALL_PREFIX"], name)
        path = Path(os.environ.get("DESTDIR", "") + str(installed))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
