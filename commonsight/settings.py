"""The options of a run, parsed into `ModelSettings`, `RuntimeSettings` and `UpdateRequest`.

Each option is one dataclass field. Its metadata holds the help text and the allowed values, from which the
command line and Prefect's Run form are generated. docs/settings.md describes each option.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pkgutil import resolve_name
from typing import Any, Literal, NoReturn, get_args

from commonsight.errors import UsageError
from commonsight.vision.encoders import ENCODERS
lazy from commonsight.topics.variants import VARIANTS, Variant
lazy from commonsight.vision.encoders.base import Encoder

Model = Literal["reward", "plsa", "location", "cluster", "combined", "tsi", "rtsi"]
Quality = Literal["fast", "normal", "high"]
Device = Literal["cpu", "cuda"]
Regions = Literal["auto", "hessian-affine", "saliency"]

# What a change to a stored setting invalidates: the features (so the change is refused), the model, or only
# the cut of the category tree.
type Scope = Literal["features", "model", "cut"]


@dataclass(frozen=True)
class OptionSpec:
    """The metadata of one option."""

    default: Any
    help: str
    choices: tuple[str, ...] = ()
    bounds: tuple[int, int] | None = None  # the inclusive range of an integer
    metavar: str | None = None  # the placeholder for the value in `--help`
    is_path: bool = False
    scope: Scope | None = None  # None if the store does not record the option


def _declare_option(default: Any, help: str, *, is_secret: bool = False, **metadata: Any) -> Any:
    """Return a dataclass field with an `OptionSpec`. A `default` of `list` stands for an empty list."""
    if default is list:
        return field(default_factory=list, metadata={OptionSpec: OptionSpec(None, help, **metadata)})
    spec = OptionSpec(default, help, **metadata)
    return field(default=default, repr=not is_secret, metadata={OptionSpec: spec})


def _declare_directory(help: str) -> Any:
    return _declare_option(None, help, is_path=True, metavar="DIRECTORY")


def get_option_specs(settings_type: type[Any]) -> dict[str, OptionSpec]:
    """Return the metadata of each field of `settings_type` that is an option, by field name."""
    return {spec.name: spec.metadata[OptionSpec] for spec in fields(settings_type) if spec.metadata}


def format_option(name: str) -> str:
    """Return the command-line spelling of the option `name`."""
    return "--" + name.replace("_", "-")


def _reject_value(name: str, value: object, expected: str) -> NoReturn:
    raise UsageError(f"{format_option(name)} must be {expected}, not {value!r}")


def _validate_options(settings: object) -> None:
    """Check each option of `settings` against its `OptionSpec`, and convert it to a built-in type."""
    for name, spec in get_option_specs(type(settings)).items():
        value = getattr(settings, name)
        if spec.choices and value not in spec.choices:
            _reject_value(name, value, f"one of {', '.join(spec.choices)}")
        if spec.bounds and not (spec.default == "auto" and value == "auto"):
            minimum, maximum = spec.bounds
            if (
                isinstance(value, bool)
                or not isinstance(value, Integral)
                or not minimum <= int(value) <= maximum
            ):
                prefix = "auto or " if spec.default == "auto" else ""
                _reject_value(name, value, f"{prefix}a whole number from {minimum} to {maximum}")
            object.__setattr__(settings, name, int(value))
        if spec.is_path and spec.scope is None and value is not None:
            object.__setattr__(settings, name, str(value))


@dataclass(frozen=True)
class ModelSettings:
    """The settings that determine the results. The store records them, under their field names."""

    features: str = _declare_option(
        "dino",
        "DINOv2, or the papers' SIFT, which needs no weights.",
        choices=tuple(ENCODERS),
        scope="features",
    )
    quality: Quality = _declare_option(
        "normal",
        "Fast uses fewer patches, for a first look. High uses more, and takes several times as long.",
        choices=get_args(Quality),
        scope="features",
    )
    regions: Regions = _declare_option(
        "auto",
        "The detector for SIFT; auto is that of the model's paper.",
        choices=get_args(Regions),
        scope="features",
    )
    categories: int | Literal["auto"] = _declare_option(
        "auto",
        "The number of object categories, not counting the background.",
        bounds=(1, 10_000),
        scope="cut",
    )
    granularity: float = _declare_option(
        1.0, "Above 1 for finer categories, below 1 for coarser.", scope="cut"
    )
    classes: list[str] = _declare_option(
        list,
        "The categories by name: a comma-separated list, or a file with one a line. Empty for none.",
        is_path=True,
        metavar="NAMES",
        scope="cut",
    )
    fuse: bool = _declare_option(
        False, "Find categories with the second network too. A new store of high quality does.", scope="model"
    )
    model: Model = _declare_option(
        "reward", "Which evidence the topic model weighs.", choices=get_args(Model), scope="model"
    )
    words: int | Literal["auto"] = _declare_option(
        "auto", "The size of the codebook.", bounds=(2, 65_535), scope="model"
    )
    seed: int = _declare_option(
        0, "The same seed gives the same results.", bounds=(0, 2**32 - 1), scope="model"
    )
    # Overrides of the pipeline's tuned fields, for ablations with `refit`. The store does not record them.
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _validate_options(self)
        granularity: object = self.granularity
        if not (isinstance(granularity, Real) and 0 < float(granularity) < math.inf):
            _reject_value("granularity", granularity, "a number above 0")
        object.__setattr__(self, "granularity", float(self.granularity))
        if self.fused:
            self.require_grid("--classes, --examples and --fuse do")

    def require_grid(self, subject: str) -> None:
        """Raise UsageError, with a message that begins with `subject`, unless the patches are on a grid."""
        if self.encoder_type.layout != "grid":
            raise UsageError(f"{subject} not work with --features {self.features}")

    def to_stored(self) -> dict[str, Any]:
        """Return the settings as the manifest records them, with `regions="auto"` resolved."""
        stored = {name: getattr(self, name) for name in get_option_specs(ModelSettings)}
        if self.regions == "auto" and self.encoder_type.detects_regions:
            stored["regions"] = self.variant.regions
        return stored

    def find_changed_scopes(self, stored: Mapping[str, Any]) -> set[Scope]:
        """Return the `Scope` of each setting whose value differs from that in `stored`."""
        specs = get_option_specs(ModelSettings)
        changed_names = [name for name, value in self.to_stored().items() if stored.get(name) != value]
        return {scope for name in changed_names if (scope := specs[name].scope)}

    @property
    def fused(self) -> bool:
        """Whether the categories are found from both networks' vectors."""
        return self.fuse or bool(self.classes)

    @property
    def encoder_type(self) -> type[Encoder]:
        """The class that `features` names."""
        encoder_type: type[Encoder] = resolve_name(ENCODERS[self.features])
        return encoder_type

    @property
    def variant(self) -> Variant:
        """The topic model that `model` names."""
        return VARIANTS[self.model]


@dataclass(frozen=True)
class WebAccess:
    """The settings that control how URLs are fetched."""

    allow_private_hosts: bool = _declare_option(False, "Let URLs in lists name private and loopback hosts.")
    proxy: str | None = _declare_option(
        None, "Fetch URLs through this HTTP proxy.", metavar="URL", is_secret=True
    )
    user_agent: str | None = _declare_option(
        None, "Send this User-Agent with requests for URLs.", metavar="TEXT"
    )
    ignore_opt_outs: bool = _declare_option(
        False, "Also fetch images whose X-Robots-Tag says noai or noindex."
    )

    def __post_init__(self) -> None:
        if self.proxy and not re.fullmatch(r"(?i)https?://([^/]*@)?[\w.\[\]:-]+/?", self.proxy):
            # The value may hold a password, so the message omits it.
            raise UsageError("--proxy must be an address such as http://proxy:3128")
        if self.user_agent and not (self.user_agent.isascii() and self.user_agent.isprintable()):
            _reject_value("user_agent", self.user_agent, "one line of ASCII text")


@dataclass(frozen=True)
class RuntimeSettings:
    """Where and how one run executes. The store does not record these."""

    weights: str | None = _declare_directory(
        "A directory with the network's weights, in place of the download."
    )
    text_weights: str | None = _declare_directory("The same, for the second network.")
    mask_weights: str | None = _declare_directory("The same, for the network that `refine` uses.")
    device: Device = _declare_option("cpu", "Where the network runs.", choices=get_args(Device))
    workers: int | Literal["auto"] = _declare_option(
        "auto", "The number of local worker processes.", bounds=(1, 1_024)
    )
    scheduler: str | None = _declare_option(
        None, "Run on the Dask cluster at this address.", metavar="ADDRESS"
    )
    shard_size: int | Literal["auto"] = _declare_option(
        "auto", "The number of images in each task.", bounds=(1, 4_096)
    )
    web: WebAccess = WebAccess()

    def __post_init__(self) -> None:
        _validate_options(self)


@dataclass(frozen=True)
class Settings:
    """Both kinds of setting, for code that needs both, such as loading a network."""

    model: ModelSettings = field(default_factory=ModelSettings)
    runtime: RuntimeSettings = RuntimeSettings()


@dataclass(frozen=True)
class UpdateRequest:
    """What one command asks of a store. An empty request only applies the recorded corrections."""

    sources: list[str] = field(default_factory=list)  # to list again and ingest
    prune: bool = False  # whether to continue if most of the stored images are missing
    forget: list[str] = field(default_factory=list)  # sources, directories or images to erase
    # Categories to add to those that runs refine. An empty list means all, and None changes nothing.
    refine: list[int] | None = None
    stop_refining: bool = False
    # The fields of `ModelSettings` that the user set. The others are the store's.
    model_overrides: Mapping[str, Any] = field(default_factory=dict)
    examples: str | None = _declare_option(
        None,
        "The categories by example: a directory for each, or a table of labels. Empty for none.",
        is_path=True,
        metavar="PATH",
    )
    index: bool = _declare_option(False, "Store the second network's vectors, which a text search needs.")
    refit: bool = _declare_option(False, "Learn the model again from the stored descriptors.")

    def __post_init__(self) -> None:
        _validate_options(self)
        # Reject invalid values before any store is opened. `update_store` first reads `classes` into a list.
        if isinstance(self.model_overrides.get("classes", []), list):
            self.resolve_model_settings({})

    @property
    def changes_refinement(self) -> bool:
        """Whether this is a request from the `refine` command."""
        return self.refine is not None or self.stop_refining

    def resolve_model_settings(self, stored: Mapping[str, Any]) -> ModelSettings:
        """Return `model_overrides` applied over `stored`, a manifest's settings (empty if it is new)."""
        overrides = self.model_overrides
        is_high_quality = overrides.get("quality") == "high" and overrides.get("features", "dino") == "dino"
        settings = ModelSettings(**{**(stored or {"fuse": is_high_quality}), **overrides})
        if self.examples:
            settings.require_grid("--classes, --examples and --fuse do")
        if self.changes_refinement:
            settings.require_grid("refine does")
        for name, value in settings.to_stored().items():
            if stored and OPTIONS[name].scope == "features" and value != stored[name]:
                raise UsageError(
                    f"{format_option(name)} {value} does not fit this store, which was made with "
                    f"{format_option(name)} {stored[name]}; leave the option out, or use another store"
                )
        return settings

    def require_stored_settings(self, stored: Mapping[str, Any], command: str) -> ModelSettings:
        """Return `resolve_model_settings(stored)`, for a `command` that must not change the model."""
        settings = self.resolve_model_settings(stored)
        if settings.to_stored() != stored or self.refit or self.examples is not None:
            raise UsageError(f"{command} uses the store's model as it is; change its settings with discover")
        return settings


# Every option, by name, in the order of `--help`.
OPTIONS: dict[str, OptionSpec] = {
    name: spec
    for settings_type in (ModelSettings, UpdateRequest, RuntimeSettings, WebAccess)
    for name, spec in get_option_specs(settings_type).items()
}


def parse_options(options: Mapping[str, Any]) -> tuple[UpdateRequest, RuntimeSettings]:
    """Validate the keyword arguments of a public function. A value of None counts as not set."""
    valid_names = [*OPTIONS, "parameters"]
    for name in options.keys() - set(valid_names):
        raise UsageError(f"there is no setting {name!r}; the settings are {', '.join(valid_names)}")

    def select_options(settings_type: type[Any], *extra_names: str) -> dict[str, Any]:
        names = [*get_option_specs(settings_type), *extra_names]
        return {name: options[name] for name in names if options.get(name) is not None}

    model_overrides = select_options(ModelSettings, "parameters")
    request = UpdateRequest(model_overrides=model_overrides, **select_options(UpdateRequest))
    return request, RuntimeSettings(
        web=WebAccess(**select_options(WebAccess)), **select_options(RuntimeSettings)
    )


def parse_runtime_settings(options: Mapping[str, Any]) -> RuntimeSettings:
    """Return the `RuntimeSettings` of `parse_options(options)`."""
    return parse_options(options)[1]
