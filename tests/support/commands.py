import json

from typer.testing import CliRunner

from continuum.cli import app


def continuum(*arguments, code=0, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result


def as_json(*arguments, **options):
    return json.loads(continuum(*arguments, "--json", **options).stdout)


def write_log(path, requests):
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return path
