"""The handle on a model's sites: what they are, what ran, and the end of a step."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from narrowcast.nn.binding import Binding
from narrowcast.nn.scales import Histories
from narrowcast.sites import Site, site_table


class Bound(Protocol):
    """A module that multiplies by its weight under a binding."""

    binding: Binding

    @property
    def weight(self) -> Tensor: ...


class Precision:
    """Returned by `convert`. It lists the sites, reports what ran and holds the scale histories."""

    def __init__(self, members: Sequence[Bound | Site], notes: Sequence[str] = ()) -> None:
        self._members, self._notes = tuple(members), tuple(notes)
        self._layers = [member for member in members if not isinstance(member, Site)]
        self._histories = Histories(
            {
                f"{layer.binding.sites[0].name}.{operand}": scaler
                for layer in self._layers
                for operand, scaler in layer.binding.scalers.items()
            }
        )
        self.commits = 0
        self.refresh()

    @property
    def sites(self) -> list[Site]:
        """Every matmul weight, converted or not."""
        return [site for m in self._members for site in ((m,) if isinstance(m, Site) else m.binding.sites)]

    def calls(self) -> dict[str, dict[str, dict[str, int]]]:
        """What has run: converted site → matmul → backend and operands → count."""
        return {
            site.name: {matmul: tally.read() for matmul, tally in layer.binding.tallies.items()}
            for layer in self._layers
            for site in layer.binding.sites
        }

    def report(self) -> str:
        """The sites as a table, with the calls that really ran."""
        ran = {
            name: " / ".join(", ".join(f"{n} {label}" for label, n in seen.items()) or "0" for seen in matmuls.values())
            for name, matmuls in self.calls().items()
        }
        sites = self.sites
        return "\n".join([site_table(sites, {s.name: ran.get(s.name, "not counted") for s in sites}), *self._notes])

    def commit(self, accept: Tensor | None = None) -> None:
        """End an optimizer step. If `accept`, a bool tensor, is false, the step's amaxes are thrown away."""
        self._histories.commit(accept)
        self.commits += 1
        self.refresh()

    def refresh(self) -> None:
        """Cast cached weights again. Needed only after a change that narrowcast cannot see, such as through `.data`."""
        for layer in self._layers:
            layer.binding.recast_weight(layer.weight)

    def state_dict(self) -> dict[str, Tensor]:
        """The scale histories, as of the last commit."""
        return self._histories.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._histories.load_state_dict(state)
        self.refresh()
