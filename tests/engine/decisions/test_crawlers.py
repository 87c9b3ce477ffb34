import pytest
from crawleruseragents import CRAWLER_USER_AGENTS_DATA

from banditd.engine.decisions.crawlers import is_crawler

_CHROME = "AppleWebKit/537.36 (KHTML, like Gecko) Chrome/120.0.0.0"
_IPHONE = "Mozilla/5.0 (iPhone; CPU iPhone OS 17_4 like Mac OS X) AppleWebKit/605.1.15 (KHTML, like Gecko)"


def test_every_example_in_the_crawler_list_is_detected_except_android_apps():
    entries = [
        entry for entry in CRAWLER_USER_AGENTS_DATA if entry["pattern"] not in ("okhttp", "HttpUrlConnection")
    ]
    examples = [example for entry in entries for example in entry["instances"]]
    assert len(examples) > 1000
    assert [example for example in examples if not is_crawler(example)] == []


@pytest.mark.parametrize(
    "user_agent",
    [
        f"Mozilla/5.0 (Windows NT 10.0; Win64; x64) {_CHROME} Safari/537.36 Edg/120.0.0.0",
        f"Mozilla/5.0 (Linux; Android 10; CUBOT X30) {_CHROME} Mobile Safari/537.36",
        f"Mozilla/5.0 (Linux; Android 14; Pixel 8 Build/AP2A.240805.005; wv) {_CHROME} Mobile Safari/537.36",
        f"Mozilla/5.0 (Linux; Android 13; SM-S911B) {_CHROME} YaBrowser/24.1 Mobile Safari/537.36",
        f"{_IPHONE} Version/17.4 Mobile/15E148 Safari/604.1",
        f"{_IPHONE} Mobile/15E148 Instagram 320.0.0.23.109",
        f"{_IPHONE} Mobile/15E148 [FBAN/FBIOS;FBAV/455.0.0.38.107]",
        f"{_IPHONE} Mobile/15E148 [Pinterest/iOS]",
        f"{_IPHONE} Version/17.4 Mobile/15E148 DuckDuckGo/7 Safari/605.1.15",
        "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0",
    ],
)
def test_browsers_are_not_detected_as_crawlers(user_agent):
    assert not is_crawler(user_agent)
