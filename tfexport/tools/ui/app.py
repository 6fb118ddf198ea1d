"""Lays out the tabs, and starts the server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files

# Gradio reads this as it is imported.
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

import gradio as gr
from starlette.middleware import Middleware

from tfexport.client.address import endpoint
from tfexport.errors import InputError
from tfexport.tools.diff import markup
from tfexport.tools.inspection import markup as inspection_markup
from tfexport.tools.ui import diff_tab, inspect_tab, kept_fields
from tfexport.tools.ui.access import Settings
from tfexport.tools.ui.owner import OwnerMiddleware

_HOUR_SECONDS = 3600
# Each run that a page watches counts against Gradio's limit on events, even while it only waits.
_EVENTS_AT_ONCE = 256
_STYLE = (files(__package__) / "assets/app.css").read_text("utf-8")
_SCRIPT = (files(__package__) / "assets/app.js").read_text("utf-8")


def build(settings: Settings) -> gr.Blocks:
    """Returns the app with both of its tabs."""
    with gr.Blocks(
        title="tfexport",
        analytics_enabled=False,
        fill_width=True,
        delete_cache=(_HOUR_SECONDS, _HOUR_SECONDS),
    ) as app:
        gr.HTML("<h1>tfexport</h1>")
        with gr.Tabs() as tabs:
            with gr.Tab("Diff", id="diff"):
                fields = diff_tab.build(app, settings)
            with gr.Tab("Inspect", id="inspect"):
                fields |= inspect_tab.build(settings)
        kept_fields.keep(app, fields, tabs)
    return app


@contextmanager
def running(settings: Settings, port: int) -> Iterator[str]:
    """Serves the app in other threads, and yields the owner's link to it."""
    app = build(settings)
    address = endpoint(settings.host, port)
    # The default theme fetches its fonts from Google.
    theme = gr.themes.Default(
        primary_hue="teal", font=["system-ui", "sans-serif"], font_mono=["monospace"]
    ).set(
        button_primary_background_fill="*primary_700",
        button_primary_background_fill_hover="*primary_800",
        button_primary_background_fill_dark="*primary_700",
        button_primary_border_color="*primary_700",
        layout_gap="12px",
    )
    try:
        app.launch(
            server_name=address.rpartition(":")[0],
            server_port=port,
            # Each of these would otherwise follow an environment variable.
            share=False,
            ssr_mode=False,
            mcp_server=False,
            app_kwargs={"middleware": [Middleware(OwnerMiddleware, settings.token, port)]},
            theme=theme,
            max_threads=_EVENTS_AT_ONCE,
            css=_STYLE,
            head=f"<style>{markup.STYLE}{inspection_markup.STYLE}</style>"
            f'<script type="module">{markup.SCRIPT}</script>'
            f'<script type="module">{inspection_markup.SCRIPT}</script>'
            # This one is no module, since it must have run before the page's first event.
            f"<script>{_SCRIPT}</script>",
            footer_links=[],
            enable_monitoring=False,
            prevent_thread_lock=True,
            quiet=True,
        )
    except OSError as error:
        raise InputError(f"Cannot listen on {address}. Choose another --port or --host.") from error
    try:
        yield f"http://{address}/?token={settings.token}"
    finally:
        app.close(verbose=False)
