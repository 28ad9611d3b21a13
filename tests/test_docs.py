"""The code in the README, the docs, the docstrings and examples/ runs."""

import doctest
import glob
import inspect
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import few_samples
from matplotlib import pyplot

import numpyro_popreweight as pr
from numpyro_popreweight.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text("utf-8")
]
EXAMPLES = {
    "screening_test": ("", "= 0.323"),
    "drug_trial": ("", r"Beta\(9.2, 13.8\).*Beta\(24.2, 18.8\)"),
    "mtcars": ("{data} --draws 20000", r"wt +-4\.3[3-7].*-4.398.*variance +(6\.9|7\.0).*6.554.*Chrysler Imperial"),
    "pumps": ("{data} --draws 300", r"pump 10 +rate +2\.1\d+ +0\.4\d+ +(1\.9|2\.0)"),
    "pulsars": ("{data} --draws 300", r"R = 11\.(5[3-9]|6\d) ± 0\.(4[6-9]|5[0-8])"),
    "two_stage": ("--subjects 6 --draws 20", "6 of 6 subjects are smoothed"),
    "gwtc3_reweight": ("{data} --draws 16 --compare", r"'GW190521': .*variation from gwpopulation: \d\.\de-0[4-9]"),
    "gwtc3_fit": ("{data} --draws 2", "Fitted 59 events.*sigma_spin"),
}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[few_samples] * ("data/" in page.read_text("utf-8")), id=page.name) for page in PAGES],
)
def test_page(page, request):
    blocks, names = (
        re.findall(r"^```(python|bash)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M),
        {"__name__": "__main__"},
    )
    if any("data/" in code for _, code in blocks):
        Path("data").symlink_to(request.getfixturevalue("data"))
    for language, code in blocks:
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            continue
        for line in code.replace("\\\n", "").splitlines():
            words = [path for word in shlex.split(line)[1:] for path in sorted(glob.glob(word)) or [word]]  # noqa: PTH207
            outcome = CliRunner().invoke(main, words)
            assert outcome.exit_code == 0, outcome.output


def public_callables():
    """Every public function and class, and the classes' own public methods, by name."""
    found = {}
    for module in (pr, pr.plots, pr.conjugate, pr.toy, pr.gw):
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isfunction(thing) or (inspect.isclass(thing) and not issubclass(thing, Exception)):
                found[f"{module.__name__.rpartition('.')[2]}.{name}"] = thing
    methods = (pr.Catalog.concat, pr.Catalog.select, pr.PredictiveCheck.p_value, pr.Prior.log_density)
    methods += (pr.toy.Toy.hyperposterior, pr.toy.Toy.given, pr.toy.Toy.exact, pr.toy.Toy.cdf)
    return found | {method.__qualname__: method for method in methods}


PUBLIC = public_callables()


@pytest.mark.parametrize("thing", PUBLIC.values(), ids=PUBLIC)
def test_a_docstring_has_the_parameters_and_what_is_returned(thing):
    text, signature = inspect.getdoc(thing), inspect.signature(thing)
    section = text.partition("Parameters\n---")[2].split("\n---")[0]
    listed = {name for line in section.splitlines() if not line.startswith(" ") for name in re.findall(r"\w+", line)}
    assert set(signature.parameters) - {"self"} <= listed
    assert inspect.isclass(thing) or signature.return_annotation is None or "Returns\n---" in text


@pytest.mark.parametrize("thing", [*PUBLIC.values(), pr.toy], ids=[*PUBLIC, "toy"])
def test_docstring(thing):
    test = doctest.DocTestParser().get_doctest(thing.__doc__, {}, "", None, 0)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert outcome.attempted and not outcome.failed


@few_samples
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.stem)
def test_example(script, request, monkeypatch, capsys):
    arguments, expected = EXAMPLES[script.stem]
    words = [word.format(data=request.getfixturevalue("data")) for word in arguments.split()]
    monkeypatch.setattr(sys, "argv", [str(script), *words])
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(expected, capsys.readouterr().out, re.S)
