"""Which models a fleet offers, loaded or not, and which of them a name means."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from intarsia.errors import ConfigError
from intarsia.transport.fleet import RELEASE, Member, facts_as_json, same_tower
from intarsia.v1.fleet_pb2 import TASK_GENERATE, ModelFacts, Task


@dataclass(frozen=True)
class Offer:
    """A model that some process answers for, or would load."""

    name: str
    facts: ModelFacts
    is_loaded: bool  # a process answers for it now
    has_encoder: bool
    num_workers: int = 0

    @property
    def sees_images(self) -> bool:
        return not self.facts.text_only

    @property
    def lacks_encoder(self) -> bool:
        """Whether an image would wait for a vision service that nobody is going to start."""
        return self.sees_images and not (self.has_encoder or self.facts.starts_encoder)


@dataclass(frozen=True)
class Offers:
    models: Mapping[str, Offer] = field(default_factory=dict)  # in the order of their names
    aliases: Mapping[str, str] = field(default_factory=dict)
    default_model: str | None = None

    @classmethod
    def of(cls, fleet: Collection[Member]) -> Self:
        """With the aliases and the default that the fleet's gateways announce."""
        models, default_model = {}, None
        aliases: dict[str, str] = {}
        for name in sorted({m.model for m in fleet if m.role == "supervisor" or _answers(m)}):
            models[name] = _offer(name, [member for member in fleet if member.model == name])
        for member in fleet:
            aliases |= member.info.get("aliases", {})
            default_model = default_model or member.info.get("default_model")
        return cls(models, aliases, default_model)

    def as_json(self) -> dict[str, Any]:
        offers = [vars(offer) | {"facts": facts_as_json(offer.facts)} for offer in self.models.values()]
        return {
            "release": RELEASE,
            "offers": offers,
            "aliases": self.aliases,
            "default_model": self.default_model,
        }

    @classmethod
    def from_json(cls, sent: Mapping[str, Any]) -> Self:
        if (release := sent.get("release", "0.2 or earlier")) != RELEASE:
            raise ConfigError(f"the server is of release {release}, and this is {RELEASE}")
        offers = [Offer(**offer | {"facts": ModelFacts(**offer["facts"])}) for offer in sent["offers"]]
        return cls({offer.name: offer for offer in offers}, sent["aliases"], sent["default_model"])

    def named(self, name: str) -> str | None:
        """The model that `name` spells, or is an alias of. An alias may be of a model that is not offered."""
        if name in self.models:
            return name
        target = self.aliases.get(name) or self.aliases.get(name.removesuffix(":latest"))
        return spelt_by(target or name, self.models) or target

    @property
    def fallback(self) -> str | None:
        """The model for a request that names none of them: the one for chats, or else the only one."""
        return self.fallback_for(TASK_GENERATE) or (
            next(iter(self.models)) if len(self.models) == 1 else None
        )

    def fallback_for(self, task: Task.ValueType) -> str | None:
        """The default, unless it does another task, or else the only model that does this one."""
        if default := self.default_for(task):
            return default
        able = self.able_to(task)
        return able[0] if len(able) == 1 else None

    def default_for(self, task: Task.ValueType) -> str | None:
        """One that is not on offer now counts as a chat model."""
        default = self.default_model and (self.named(self.default_model) or self.default_model)
        offer = self.models.get(default or "")
        return default if (offer.facts.task if offer else TASK_GENERATE) == task else None

    def able_to(self, task: Task.ValueType | None) -> list[str]:
        return [name for name, offer in self.models.items() if task in (None, offer.facts.task)]


def needs_workers(facts: ModelFacts) -> bool:
    """Otherwise vision services answer for the model."""
    return facts.task == TASK_GENERATE or facts.pools_decoder


def _answers(member: Member) -> bool:
    return member.role == ("worker" if needs_workers(member.facts) else "encoder")


def _offer(name: str, own: Collection[Member]) -> Offer:
    supervisors, answering = [m for m in own if m.role == "supervisor"], [m for m in own if _answers(m)]
    facts = ModelFacts()
    for member in supervisors + answering:  # what is loaded overrides what was estimated
        facts.MergeFrom(member.facts)
    facts.failures = sum(member.facts.failures for member in supervisors)  # whichever gave up
    # An encoder with other weights than every worker's is of no use.
    wanted = [member.facts.tower_fingerprint for member in answering] or [""]
    towers = [member.facts.tower_fingerprint for member in own if member.role == "encoder"]
    has_encoder = any(same_tower(tower, each) for tower in towers for each in wanted)
    return Offer(name, facts, bool(answering), has_encoder, sum(member.role == "worker" for member in own))


def spelt_by(name: str, models: Iterable[str]) -> str | None:
    """The model called `name`, or the only one that is when case, `:latest` and its owner are left out."""
    wanted = name.casefold().removesuffix(":latest").rstrip("/")
    found = []
    for model in models:
        if model == name:
            return model
        whole = model.casefold().rstrip("/")
        if wanted in (whole, whole.rpartition("/")[2]):
            found.append(model)
    return found[0] if len(found) == 1 else None
