"""Tables as one tidy DataFrame."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from normprobe.record.layout import Layout
from normprobe.record.table import Table


def tidy_frame(tables: Mapping[str, Table], layout: Layout) -> pd.DataFrame:
    sites = list(layout.sites.values())
    position = {site.name: index for index, site in enumerate(sites)}
    none = np.empty(0, dtype=np.int64)
    steps, places, metrics, values = [none], [none], [none], [np.empty(0)]
    for index, table in enumerate(tables.values()):
        rows, columns = np.nonzero(table.present)
        steps.append(table.steps[rows])
        places.append(np.array([position[name] for name in table.sites], np.int64)[columns])
        metrics.append(np.full(len(rows), index))
        values.append(table.values[rows, columns])
    step = np.concatenate(steps)
    order = np.argsort(step, kind="stable")
    place = np.concatenate(places)[order]
    return pd.DataFrame(
        {
            "step": step[order],
            "site": pd.array([site.name for site in sites], dtype="str").take(place),
            "stack": pd.array([site.stack for site in sites], dtype="str").take(place),
            "block": pd.array([site.block for site in sites], dtype="Int64").take(place),
            "role": pd.array([site.role for site in sites], dtype="str").take(place),
            "metric": pd.array(list(tables), dtype="str").take(np.concatenate(metrics)[order]),
            "value": np.concatenate(values)[order],
        },
        copy=False,
    )
