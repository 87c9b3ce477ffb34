from tests.support.cli_runner import invoke_cli


def test_key_secret_is_printed_once_and_works_until_revoked(run_command):
    secret = run_command("keys", "create", "reader", "--name", "analyst").splitlines()[-1]
    run_command("list", BANDITD_KEY=secret)
    assert "a key with the role admin" in run_command("keys", "list", BANDITD_KEY=secret, exit_code=1)
    list_output = run_command("keys", "list")
    assert secret not in list_output
    assert secret not in run_command("keys", "revoke", secret, exit_code=2)
    [key_id] = (line.split()[0] for line in list_output.splitlines() if "analyst" in line)
    run_command("keys", "revoke", key_id)
    run_command("list", BANDITD_KEY=secret, exit_code=1)


def test_keys_create_normalizes_browser_origins(run_command):
    key = run_command("keys", "create", "browser", "--origin", "https://Shop.example/", "--json")
    assert key["origins"] == ["https://shop.example"]
    assert "'browser'" in run_command("keys", "create", "public", exit_code=1)


def test_keys_recover_creates_admin_key_without_credentials(run_command, embedded):
    result = invoke_cli(embedded, "keys", "recover")
    assert str(embedded.settings["data_dir"]) in result.stderr
    assert "by the server's shell" in run_command("changes", "--limit", 1, BANDITD_KEY=result.stdout)


def test_keys_create_sets_patterns_and_expiry_of_editor(run_command):
    options = ("--name", "cart team", "--experiment", "cart.*", "--expires-at", "2099-06-15T12:00Z")
    secret = run_command("keys", "create", "editor", *options).splitlines()[-1]
    [line] = (line for line in run_command("keys", "list").splitlines() if "cart team" in line)
    assert ("cart.*" in line, "2099-06" in line) == (True, True)
    assert "editor only of cart.*" in run_command(
        "create", "other", "a", "b", BANDITD_KEY=secret, exit_code=1
    )
