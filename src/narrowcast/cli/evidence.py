from narrowcast.cli.options import DEFAULT_LEDGER, Json, LedgerPath, answer
from narrowcast.evidence.ledger import Ledger
from narrowcast.evidence.record import Evidence
from narrowcast.tables import table


def evidence(ledger: LedgerPath = DEFAULT_LEDGER, as_json: Json = False) -> None:
    """List the ledger's records as current or stale on this machine, and why."""
    from narrowcast.measure.promote import why_stale

    found, promoted = Ledger(ledger).records(), Ledger(ledger).promoted()

    def before(record: Evidence) -> list[Evidence]:
        """The promotions that it builds on: those before its own, or all."""
        places = [place for place, other in enumerate(promoted.items) if other.id == record.id]
        return promoted.items[: max(places, default=None)]

    records = [
        {
            "id": record.id,
            "created": record.created[:19],
            "body": f"{record.settings['body']} ({record.settings['size']})",
            "candidates": ",".join(record.names),
            "winner": record.winner,
            "promoted": record.id in {other.id for other in promoted.items},
            "current": not (stale := why_stale(record, before(record))),
            "reason": stale,
            "complete": record.complete,
            "command": record.command,
        }
        for record in found.items
    ]
    rows = (
        [
            *(row[key] for key in ("id", "created", "body", "candidates")),
            row["winner"] or ("none" if row["complete"] else "interrupted"),
            "yes" if row["promoted"] else "",
            "current" if row["current"] else f"stale: {row['reason']}",
        ]
        for row in records
    )
    header = ["id", "measured (UTC)", "body", "candidates", "winner", "promoted", "state"]
    listing = table(header, rows) if records else f"{ledger} holds no records. `narrowcast ablate` makes one."
    damaged = list(dict.fromkeys([*found.damaged, *promoted.damaged]))
    answer(as_json, {"records": records, "damaged": damaged}, "\n".join([listing, *damaged]))
