"""The latest notifications, with buttons that send a test and retry a delivery."""

from starlette.responses import Response

from banditd.console.routing import PageRequest, redirect_to, register_page

PATH = "/console/notifications"
DELIVERY_COUNT = 100


@register_page("GET", PATH, "signed_in")
async def show_notifications(page: PageRequest) -> Response:
    outbox = page.engine.outbox
    return await page.render_page(
        "notifications.html",
        is_enabled=outbox.is_enabled,
        is_signed=page.engine.config.notify_secret is not None,
        deliveries=await outbox.list_deliveries(DELIVERY_COUNT),
    )


@register_page("POST", f"{PATH}/test", "admin")
async def send_test_notification(page: PageRequest) -> Response:
    delivery = await page.engine.outbox.send_test(page.actor)
    return redirect_to(PATH, done=f"notification_{delivery.status}")


@register_page("POST", f"{PATH}/{{notification_id}}/retry", "admin")
async def retry_notification(page: PageRequest) -> Response:
    delivery = await page.engine.outbox.retry_delivery(page.request.path_params["notification_id"])
    return redirect_to(PATH, done=f"notification_{delivery.status}")
