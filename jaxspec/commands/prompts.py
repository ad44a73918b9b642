"""The options of every command that reads a file of prompts."""

import argparse

from jaxspec.utils.prompt_files import FORMATS

FILE_HELP = "prompts or conversations, as text lines, JSON, JSON lines or CSV"


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--field", metavar="NAME", help="the file's key or column for the prompt (the usual ones)")
    add("--format", choices=FORMATS, help="of the file (by its suffix, or else its first line)")
