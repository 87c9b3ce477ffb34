"""Links that open an experiment's page with one variant forced."""

from urllib.parse import quote, urlencode, urlsplit

from banditd.domain.experiment import Experiment


def build_preview_links(experiment: Experiment) -> dict[str, str]:
    """Return a URL for each active variant, by id. Without `preview_url`, each is only a query string."""
    url, parameter = urlsplit(experiment.preview_url or ""), f"banditd.{experiment.id}"
    return {
        variant.id: url._replace(
            query="&".join(filter(None, (url.query, urlencode({parameter: variant.id}, quote_via=quote))))
        ).geturl()
        for variant in experiment.variants
        if not variant.retired_at
    }
