"""Checks structural tags with XGrammar itself. It reads a list of xgrammarCase as JSON, and prints each fault."""

import json
import sys
from unittest.mock import MagicMock

import tvm_ffi  # noqa: F401 (XGrammar's bindings must not see the stand-ins below.)

# XGrammar imports these for tokenizers and tensors, of which matching a text needs neither.
for module in ("torch", "transformers"):
    sys.modules[module] = MagicMock()

import xgrammar  # noqa: E402

compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]))
faults = 0
for case in json.load(sys.stdin):
    try:
        grammar = compiler.compile_structural_tag(case["Tag"])
    except Exception as error:
        print(case["Name"], "does not compile:", error)
        faults += 1
        continue
    for text in case["Allowed"] + case["Forbidden"]:
        matcher = xgrammar.GrammarMatcher(grammar, terminate_without_stop_token=True)
        allowed = matcher.accept_string(text) and matcher.is_terminated()
        if allowed != (text in case["Allowed"]):
            print(case["Name"], "allows" if allowed else "forbids", repr(text))
            faults += 1
sys.exit(1 if faults else 0)
