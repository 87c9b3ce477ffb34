"""An example shop with a temporary banditd service. Run `python examples/shop/shop.py`.

No request of a customer waits for banditd: the page loads it in the background, and the checkout writes
to an outbox.
"""

import secrets
import signal
import sys
import tempfile
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import click
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.templating import Jinja2Templates
from orders import OrderStore
from pydantic import BaseModel, Field
from temporary_service import create_resource, run_temporary_service

from banditd.client import Client, ClientError

DIRECTORY = Path(__file__).parent
PRICE = Decimal("24.00")
EXPERIMENTS = [
    # The reward is the order total, which the checkout reports.
    {"id": "button", "variants": ["blue", "orange"], "reward": {"type": "amount", "currency": "EUR"}},
    # The reward is a click, which the page reports with the browser key.
    {
        "id": "headline",
        "variants": ["plain", {"id": "warm", "payload": {"text": "Your coffee deserves this mug"}}],
        "reward": {"source": "browser", "goal": "click"},
    },
]


class Order(BaseModel):
    id: str = Field(min_length=1, max_length=64)
    """The page generates it for each purchase, and repeats it in a retry so that nothing is ordered twice."""
    quantity: int = Field(ge=1, le=9)
    unit_id: str | None = None


def build_shop(orders: OrderStore, bandit: Client, url: str, browser_key: str) -> FastAPI:
    shop = FastAPI(openapi_url=None)
    templates = Jinja2Templates(DIRECTORY)

    @shop.get("/")
    async def render_page(request: Request) -> Response:
        return templates.TemplateResponse(
            request, "page.html", {"url": url, "key": browser_key, "price": PRICE}
        )

    @shop.get("/page.js")
    async def get_script() -> Response:
        return FileResponse(DIRECTORY / "page.js")

    @shop.get("/results")
    def render_results(request: Request) -> Response:
        results = []
        with suppress(ClientError):  # The template then says that banditd is not responding.
            results = [bandit.stats(name) for name in ("button", "headline")]
        return templates.TemplateResponse(request, "results.html", {"results": results})

    @shop.post("/checkout")
    def place_order(order: Order) -> dict[str, str]:
        total = orders.add_order(order.id, PRICE * order.quantity, order.unit_id)
        return {"message": f"Thank you. Order {order.id} comes to €{total}."}

    return shop


@click.command()
@click.option("--port", default=8080, show_default=True, help="The shop's port.")
def main(port: int) -> None:
    """Run the example shop. Its data is deleted when it stops."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    admin_key = secrets.token_urlsafe(16)
    with suppress(KeyboardInterrupt), run_temporary_service(admin_key) as url:
        for experiment in EXPERIMENTS:
            create_resource(f"{url}/experiments", admin_key, experiment)
        server_key, browser_key = (
            create_resource(f"{url}/keys", admin_key, {"role": role})["key"] for role in ("server", "browser")
        )
        click.echo(f"shop       http://127.0.0.1:{port}\nconsole    {url}/console\nadmin key  {admin_key}")
        with (
            tempfile.TemporaryDirectory() as data_directory,
            # The outbox retries a failed report, so the client need not wait long.
            Client(url, server_key, patience=2) as bandit,
            OrderStore(Path(data_directory, "shop.sqlite3"), bandit) as orders,
        ):
            uvicorn.run(build_shop(orders, bandit, url, browser_key), port=port, log_level="warning")


if __name__ == "__main__":
    main()
