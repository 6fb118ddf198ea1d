"""Keeps what was typed in the browser's session storage, so that a reload loses none of it.

Gradio reloads the page by itself after a lost connection. All of this runs in the browser, and so
works while the server is away. `assets/app.js` has the functions that these events call.
"""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from tfexport.tools.ui import parts


def keep(app: gr.Blocks, fields: Mapping[str, Any], tabs: gr.Tabs) -> None:
    """Stores `fields` by their names as they change, and the open tab. A new page restores them."""
    names, components = list(fields), list(fields.values())
    changes = [component.change for component in components]
    store = parts.script(f"tfx.store({names}, values)")
    gr.on(changes, None, components, js=store, **parts.EVENT)
    restore = parts.script(f"tfx.restore({names}, values)")
    app.load(None, components, components, js=restore, **parts.EVENT)

    for tab in tabs.children:
        tab.select(None, js=parts.script(f"tfx.storeTab({tab.id!r})"), **parts.EVENT)
    app.load(None, None, tabs, js=parts.script("tfx.restoreTab()"), **parts.EVENT)
