"""Describes clserve's public interface as facts, one to a line, in sections that match the files in stored/."""

import dataclasses
import enum
import importlib
import inspect
import logging.handlers
import re
import typing
from importlib import resources
from pathlib import Path

import numpy as np
import pydantic
import typer.main
from prometheus_client.parser import text_string_to_metric_families

import clserve
from clserve import errors, ops
from clserve.cli.main import app
from clserve.graph.target import Target
from clserve.runtime.tuner import choices_of
from tests.support.scraping import Scrape

PACKAGE = Path(clserve.__file__).parent

# Not exported, but documented, or the type of something that is.
OTHER_PUBLIC_NAMES = {
    "clserve.errors": ["WriteError"],
    "clserve.graph.model": ["Model"],
    "clserve.jobs.summary": ["JobSummary"],
    "clserve.ops.activation": ["Kind"],
    "clserve.ops.pad": ["Mode"],
    "clserve.ops.spec": ["Layout"],
    "clserve.runtime.devices": ["Device"],
    "clserve.runtime.profile": ["LaunchProfile", "Profile"],
    "clserve.runtime.session": ["Precision"],
    "clserve.workers.pool": ["OnError"],
}
STABLE_MODULES = re.compile(
    r"clserve\.(errors|ops\.\w+|specs\.files|runtime\.(session|devices)|workers\.(pool|predictor)|jobs\.(spec|run))"
)
PROTOCOLS = ("__enter__", "__exit__", "__getitem__", "__iter__", "__len__")
# A name that ends with one of these is another form of its family's kernel.
FAMILY_VARIANT = re.compile("_(taps|pointwise|winograd)$")


def python_api():
    for package in (clserve, ops):
        for name in package.__all__:
            value = getattr(package, name)
            yield f"{package.__name__} exports {name}"
            if not inspect.ismodule(value):
                yield from _describe(f"{package.__name__}.{name}", value)
                yield from _importable(name, value)
    for module, names in OTHER_PUBLIC_NAMES.items():
        for name in names:
            yield from _describe(f"{module}.{name}", getattr(importlib.import_module(module), name))
    yield f"clserve.BatchError('', 3).index is {errors.BatchError('', 3).index}"
    if (resources.files("clserve.specs") / "spec-v1.schema.json").is_file():
        yield "clserve.specs holds spec-v1.schema.json"


def _importable(name, value):
    """Any module that has the name counts, so that a definition may move and leave an import behind."""
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        if STABLE_MODULES.fullmatch(module) and getattr(importlib.import_module(module), name, None) is value:
            yield f"{module} has {name}"


def _describe(name, value):
    if typing.get_origin(value) is typing.Literal:
        yield from (f"{name} allows {option!r}" for option in typing.get_args(value))
    elif not inspect.isclass(value):
        yield from _signature(name, value)
    else:
        yield from _class(name, value)


def _class(name, cls):
    for base in cls.__mro__[1:]:
        if issubclass(base, Exception) or base is ops.Op:
            yield f"{name} is a {base.__name__}"
    if issubclass(cls, pydantic.BaseModel):
        yield from _pydantic_fields(name, cls)
    elif dataclasses.is_dataclass(cls):
        yield from (f"{name} has the field {field.name}" for field in dataclasses.fields(cls))
    own = {member for base in cls.__mro__ if base.__module__.startswith("clserve.") for member in vars(base)}
    for member in own:
        value = inspect.getattr_static(cls, member)
        if member in PROTOCOLS:
            yield f"{name} has {member}"
        elif member.startswith(("_", "model_config", "model_post_init")) and member not in ("__init__", "__call__"):
            continue
        elif inspect.isroutine(value) and callable(getattr(cls, member)):
            yield from _signature(f"{name}.{member}", getattr(cls, member))
        else:
            yield f"{name} has the attribute {member}"


def _pydantic_fields(name, cls):
    required = sorted(field for field, info in cls.model_fields.items() if info.is_required())
    yield f"{name} requires the fields {required}"
    for field, info in cls.model_fields.items():
        default = "" if info.is_required() else f" = {info.get_default(call_default_factory=True)!r}"
        yield f"{name} has the field {field}{default}"
        yield from (f"{name}.{field} allows {option!r}" for option in _choices(info.annotation))


def _choices(annotation):
    if isinstance(annotation, enum.EnumType):
        return [member.value for member in annotation]
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [option for argument in typing.get_args(annotation) for option in _choices(argument)]


def _signature(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{name} requires {[each.name for each in named if each.default is each.empty]}"
    for position, each in enumerate(parameters):
        where = f" at {position}" if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) else ""
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name} takes {each.name}{default}, {each.kind.description}{where}"


def command_line():
    for name, command in typer.main.get_command(app).commands.items():
        parameters, hints = command.params, typing.get_type_hints(inspect.unwrap(command.callback))
        yield f"{name} requires {[each.opts[0] for each in parameters if each.required]}"
        for position, each in enumerate(each for each in parameters if each.param_type_name == "argument"):
            yield f"{name} takes the argument {each.name} = {each.default!r} at {position}, nargs {each.nargs}"
        for each in parameters:
            if each.param_type_name == "option":
                kind = "flag" if each.is_flag else "repeatable option" if each.multiple else "option"
                default = getattr(each.default, "value", each.default)
                for spelling in (*each.opts, *each.secondary_opts):
                    yield f"{name} takes the {kind} {spelling} = {default!r}"
                yield from (f"{name} {each.opts[0]} allows {choice}" for choice in _choices(hints[each.name]))


def pool():
    """What a live pool shows: its metrics, its logger and its workers."""
    logger, records = logging.getLogger("clserve.workers"), logging.handlers.BufferingHandler(capacity=1000)
    level = logger.level
    logger.addHandler(records)
    logger.setLevel(logging.INFO)
    try:
        with clserve.Pool(1, "cpu", address="local", metrics_port=0) as opened:
            opened.map(ops.Pad(pads=1), [np.ones((1, 1, 3, 4), np.float32)])
            text, (worker,) = Scrape(opened.metrics_url).text, opened.workers
    finally:
        logger.removeHandler(records)
        logger.setLevel(level)
    yield from (f"clserve.workers logs at {record.levelname}" for record in records.buffer)
    yield from (f"a worker has {name}" for name in dir(worker) if not name.startswith("_"))
    for family in text_string_to_metric_families(text):
        buckets = dict.fromkeys(sample.labels["le"] for sample in family.samples if "le" in sample.labels)
        yield f"{family.name} is a {family.type}" + f" with the buckets {' '.join(buckets)}" * bool(buckets)
        for sample in family.samples:
            yield f"{sample.name} has the labels {sorted(sample.labels)}"
            for label in sample.labels.keys() - {"device", "le"}:
                yield f"{family.name} has {label}={sample.labels[label]}"


def environment():
    """Only that the source still names them. The tests of each feature set them."""
    return (f"{name} is named" for name in _string_literals(".") if re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)+", name))


def profile_families():
    """A CPU cannot launch them all, so each is looked for as a kernel's name, or as a string that may stand for one."""
    kernels = [name for path in PACKAGE.rglob("*.cl") for name in re.findall(r"KERNEL (\w+)\(", path.read_text())]
    names = {FAMILY_VARIANT.sub("", name) for name in kernels} | _string_literals("kernels", "compiler", "runtime")
    yield from (f"{name} is a family" for name in names)
    profile = clserve.Session("cpu").profile(_convolution(8, 3, groups=8), np.ones((1, 8, 8, 8), np.float32), "NHWC")
    yield f"a depthwise convolution runs as {[launch.family for launch in profile]}"


def _string_literals(*folders):
    paths = [path for folder in folders for path in (PACKAGE / folder).rglob("*.py")]
    return {name for path in paths for name in re.findall(r'"(\w+)"', path.read_text())}


def tuning_keys():
    """A stored setting is `LAYER: TILE`. Which tiles exist may change, so their numbers are left out."""
    layers = (
        _convolution(32, 3, padding=1),
        _convolution(32, 3, stride=2, dilation=(1, 2)),
        _convolution(32, 3, groups=32),
        ops.Deconv(weight=np.ones((32, 32, 2, 2), np.float32), stride=2),
    )
    targets = (
        Target(is_cpu=True, vector_width=8, compute_units=2),
        Target(is_cpu=False, vector_width=1, compute_units=64),
        Target(is_cpu=False, vector_width=1, compute_units=64, tensor_cores=True, precision="tf32"),
    )
    for op in layers:
        for target in targets:
            for choice in choices_of(op, np.ones((3, 28, 28, 32), np.float32), "NHWC", target):
                yield from (re.sub(r"=\w+", "=_", choice.setting(tile)) for tile in choice.tiles)


def _convolution(channels, kernel, groups=1, **rest):
    return ops.Conv(weight=np.ones((channels, channels // groups, kernel, kernel), np.float32), groups=groups, **rest)
