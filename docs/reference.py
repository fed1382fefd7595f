"""MkDocs hook that generates the API reference, the command reference and the planner's table of rules.

It replaces three markers in the pages: `<!-- names of PACKAGE -->`, `<!-- commands -->` and `<!-- planner rules -->`.
"""

import functools
import importlib
import inspect
import json
import re

import griffe
from mkdocs.exceptions import PluginError
from typer.testing import CliRunner

import resolvent
from resolvent.cli.app import app
from resolvent.planning.selection.rules import RULES

# The members that belong to the documented API, in display order. Any other member of a class is internal, or is
# described in the Parameters or Attributes section of the class. An override is documented by its base class.
_DOCUMENTED_MEMBERS = {
    "AdaptiveRidge": "guided",
    "Admissible": "derivative",
    "Analysis": "error_bound",
    "Audit": "violated",
    "Comparison": "save",
    "DenoisingNetwork": "forward denoise certificate",
    "FanBeam": "fbp pixel_driven",
    "Function": (
        "__call__ prox grad conjugate lipschitz translated envelope prox_map grad_map has_prox basis "
        "shape convex strong_convexity weak_convexity smoothness separable never_negative nearest identify "
        "_value _prox _grad _evaluate_conjugate _project_onto_conjugate_domain _curvature"
    ),
    "Iteration": (
        "create_initial_state step averaged stationary overwrites_state get_metric_weights parameters "
        "restore_parameters describe"
    ),
    "LayerReport": "sparsity",
    "LinearOperator": "__call__ H adjoint normal norm with_adjoint basis",
    "Manifold": "dimension slope project curvature retract",
    "Map": "relaxed forward_step mean",
    "Problem": "splitting",
    "Profile": "__call__ slope curvature minimum maximum violation",
    "Radon": "fbp pixel_driven",
    "Restoration": "misfit naive",
    "Result": "explain",
    "RobustLoss": "forward",
    "Scheme": "create_iteration build_unsuitable_error",
    "SparsityReport": "sparsity flops_before flops_after converged as_dict",
    "Stack": "split",
    "UndecimatedWavelet": "details",
    "Wavelet": "details by_level",
}
_ESTIMATOR_METHODS = ("fit", "path", "predict", "predict_proba", "predict_log_proba", "decision_function")
_POSITIONAL = griffe.ParameterKind.positional_or_keyword


class _NumpyDocstring(griffe.Docstring):
    """A docstring whose parameters keep their `name : type` lines as written.

    Griffe's parser reports the first of `{"a", "b"}` as the default, and gives every name in `a, b : type` the
    default of `a`.
    """

    def parse(self, *args, **kwargs):
        sections = super().parse(*args, **kwargs)
        for section in sections:
            if section.kind is griffe.DocstringSectionKind.parameters:
                section.value = self._restore_headers(section.value)
        return sections

    def _restore_headers(self, parameters):
        """Return one entry per `name : type` line of the Parameters section, with the description from `parameters`."""
        descriptions = {parameter.name: parameter.description for parameter in parameters}
        section_text = re.search(r"^Parameters\n-+\n(.*?)(?=^[\w ]+\n-+$|\Z)", self.value, re.MULTILINE | re.DOTALL)[1]
        return [
            griffe.DocstringParameter(names, annotation=type_text, description=descriptions[names.split(",")[0]])
            for names, type_text in re.findall(r"^([\w*][\w*, ]*?)(?: : (.+))?$", section_text, re.MULTILINE)
        ]


class DocstringExtension(griffe.Extension):
    """Complete what Griffe reads from the source with the docstrings and constructors that decorators generate."""

    def on_instance(self, *, obj, **_):
        if source := obj.docstring:
            exported = _import_export(obj)
            obj.docstring = _NumpyDocstring(
                exported.__doc__ if exported else source.value,
                lineno=source.lineno,
                parent=obj,
                parser=source.parser,
                parser_options=source.parser_options,
            )

    def on_class_members(self, *, cls, **_):
        if any(str(base) == "NamedTuple" for base in cls.bases):
            fields = [field for field in cls.attributes.values() if field.annotation]
            parameters = [griffe.Parameter(field.name, kind=_POSITIONAL, default=field.value) for field in fields]
            _set_constructor(cls, parameters)
        elif cls.path.startswith("resolvent.learn.") and (estimator_class := _import_export(cls)):
            _set_constructor(cls, map(_convert_parameter, inspect.signature(estimator_class).parameters.values()))


def _import_export(definition):
    """Return the function or class that `rv` or `rv.learn` exports for a Griffe object, or None."""
    for package in (resolvent, resolvent.learn):
        if definition.name in package.__all__ and not definition.is_module:
            exported = getattr(package, definition.name)
            if callable(exported) and f"{exported.__module__}.{definition.name}" == definition.path:
                return exported
    return None


def _set_constructor(cls, parameters):
    """Give `cls` an `__init__` that takes `self` and `parameters`."""
    self_parameter = griffe.Parameter("self", kind=_POSITIONAL)
    cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(self_parameter, *parameters)))


def _convert_parameter(parameter):
    """Convert an `inspect.Parameter` to a `griffe.Parameter`."""
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    return griffe.Parameter(parameter.name, kind=griffe.ParameterKind[parameter.kind.name.lower()], default=default)


@functools.cache
def _load_source():
    """Parse the package without importing it, because importing the names of `rv.nn` requires PyTorch."""
    return griffe.load("resolvent").modules_collection


def _list_members(definition):
    """Return the names of the members to display for an exported function or class."""
    if definition.path.startswith("resolvent.learn."):
        return [name for name in _ESTIMATOR_METHODS if name in definition.all_members]
    names = _DOCUMENTED_MEMBERS.get(definition.name, "").split()
    members = definition.all_members
    if missing := [name for name in names if name not in members or not members[name].docstring]:
        raise PluginError(f"{definition.path} has no member with a docstring for the names {missing}")
    return names


def _render_api(package_name):
    """Return one mkdocstrings directive for each name that the package exports, except its subpackages."""
    package = _load_source()[package_name]
    directives = []
    for name in sorted(importlib.import_module(package_name).__all__, key=str.lower):
        if package[name].is_module:
            continue
        definition = package[name].final_target
        members = _list_members(definition) or False
        options = {"heading_level": 2 + package_name.count("."), "members": members, "inherited_members": members}
        directives.append(f"::: {definition.path}\n    options: {json.dumps(options)}")
    return "\n\n".join(directives)


def _render_commands():
    """Return a section with the `--help` output of each command."""
    sections = []
    for command in app.registered_commands:
        name = command.name or command.callback.__name__
        invocation = CliRunner().invoke(app, [name, "--help"], prog_name="resolvent", catch_exceptions=False)
        if invocation.exit_code:
            raise PluginError(f"resolvent {name} --help failed: {invocation.output}")
        sections.append(f"## {name}\n\n```text\n{invocation.output}```")
    return "\n\n".join(sections)


def _render_planner_rules():
    """Return a Markdown table of the rules of `method="auto"`, in the order in which they are tried."""
    rows = [("rule", "the sum", "method"), ("---",) * 3]
    rows += [(rule.name, rule.condition, rule.method) for rule in RULES]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)


def on_page_markdown(markdown, **_):
    """Replace the markers in the Markdown source of one page."""
    markdown = re.sub(r"<!-- names of ([\w.]+) -->", lambda match: _render_api(match[1]), markdown)
    markdown = re.sub("<!-- commands -->", lambda _: _render_commands(), markdown)
    return re.sub("<!-- planner rules -->", lambda _: _render_planner_rules(), markdown)
