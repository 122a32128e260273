"""The handle on a model's sites: what they are, what ran, and the end of a step."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from narrowcast.backends import device as devices
from narrowcast.errors import InputError
from narrowcast.nn.binding import Binding
from narrowcast.nn.scales import Histories
from narrowcast.nn.streams import Streams
from narrowcast.roofline import too_small
from narrowcast.sites import Site, site_table

_RANDOM = "random"


class Bound(Protocol):
    """A weight that is multiplied by under a binding."""

    @property
    def binding(self) -> Binding: ...

    @property
    def weight(self) -> Tensor:
        """[out, in], or [experts, out, in]."""

    @property
    def widths(self) -> list[int]:
        """How many of the outputs are each site's."""

    def bind(self, binding: Binding) -> None: ...


class Precision:
    """It lists the sites, reports what ran and holds the scale histories."""

    def __init__(self, members: Sequence[Bound | Site], notes: Sequence[str] = (), seed: int = 0) -> None:
        self._members, self._notes = tuple(members), tuple(notes)
        self.layers = [member for member in members if not isinstance(member, Site)]
        self._histories, self._streams = Histories({}), Streams({}, seed)
        self.commits = 0
        self.gather()

    def gather(self) -> None:
        """Take charge of the layers' histories and random streams, as after a change of recipe."""
        bindings = {layer.binding.sites[0].name: layer.binding for layer in self.layers}
        scalers = {f"{site}.{name}": x for site, b in bindings.items() for name, x in b.scalers.items()}
        streams = {f"{site}.{name}": x for site, b in bindings.items() for name, x in b.streams.items()}
        self._histories, self._streams = Histories(scalers, self._histories), Streams(streams, self._streams.seed)
        self._begin_step()

    @property
    def sites(self) -> list[Site]:
        """Every matmul weight, converted or not."""
        return [site for m in self._members for site in ((m,) if isinstance(m, Site) else m.binding.sites)]

    def calls(self) -> dict[str, dict[str, dict[str, int]]]:
        """What has run: converted site → matmul → backend and operands → count."""
        return {
            site.name: {matmul: tally.read() for matmul, tally in layer.binding.tallies.items()}
            for layer in self._members
            if not isinstance(layer, Site)
            for site in layer.binding.sites
        }

    def report(self) -> str:
        """The sites as a table, with the calls that really ran."""
        ran = {
            name: " / ".join(", ".join(f"{n} {label}" for label, n in seen.items()) or "0" for seen in matmuls.values())
            for name, matmuls in self.calls().items()
        }
        bindings = [member.binding for member in self._members if not isinstance(member, Site)]
        sites, recipes = self.sites, {binding.recipe.name: binding.recipe for binding in bindings}
        table = site_table(sites, recipes, {site.name: ran.get(site.name, "not counted") for site in sites})
        return "\n".join([table, *self._notes, *self._warnings(ran)])

    def _warnings(self, ran: Mapping[str, str]) -> Iterator[str]:
        idle = [name for name, calls in ran.items() if calls == "0 / 0 / 0"]
        if 0 < len(idle) < len(ran):
            yield (
                f"Warning: {len(idle)} converted site(s), such as {idle[0]}, have not run narrow while others have. "
                "They are unused, or their parents read their weights directly."
            )
        shapes = [(x.binding.sites[0].name, x.binding.recipe, tuple(x.weight.shape)) for x in self.layers]
        yield from too_small(shapes, devices.describe(self.layers[0].weight.device)) if shapes else ()

    def commit(self, accept: Tensor | None = None) -> None:
        """End an optimizer step. If `accept`, a bool tensor, is false, the step's amaxes are thrown away."""
        self._histories.commit(accept)
        self.commits += 1
        self._begin_step()

    def refresh(self) -> None:
        """Cast cached weights again. Needed only after a change that narrowcast cannot see, such as through `.data`."""
        for layer in self.layers:
            layer.binding.recast_weight(layer.weight)

    def state_dict(self) -> dict[str, Tensor]:
        """The scale histories, and the seed and step of stochastic rounding, as of the last commit."""
        random = {_RANDOM: torch.tensor([self._streams.seed, self.commits], device="cpu")} if self._streams else {}
        return self._histories.state_dict() | random

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        random = state.get(_RANDOM)
        if bool(self._streams) != (isinstance(random, Tensor) and random.shape == (2,)):
            raise InputError(
                "This state is for other recipes: only one of it and the model rounds stochastically. "
                "Convert with the recipe and rules that it was saved under."
            )
        self._histories.load_state_dict({name: rows for name, rows in state.items() if name != _RANDOM})
        if random is not None:
            self._streams.seed, self.commits = random.tolist()
        self.gather()

    def _begin_step(self) -> None:
        self._streams.begin(self.commits)
        self.refresh()
