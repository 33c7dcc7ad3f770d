"""`bulkhead doctor`: whether this machine can serve, and what to do where it cannot."""

from bulkhead.cli import doctor_checks as checks
from bulkhead.cli.addresses import PORTS, add_address, host, port
from bulkhead.cli.arguments import Parser
from bulkhead.cli.doctor_gpus import check_gpus, survey_gpus
from bulkhead.cli.terminal import show, table


def main(arguments: list[str]) -> int:
    parser = Parser("doctor", epilog="Give it the host and the ports that you will give to serve.")
    add_address(parser)
    options = parser.parse(arguments)
    names = [*PORTS, "openai"] if options.openai_port else list(PORTS)
    ports = checks.check_ports(host(options), {name: port(options, name) for name in names})
    survey = survey_gpus()
    findings = [
        *checks.check_server(),
        *checks.check_libraries(),
        *check_gpus(survey),
        checks.check_shared_memory(len(survey.gpus)),
        checks.check_memory(),
        *ports,
    ]
    rows = []
    for finding in findings:
        rows.append(("FAIL" if finding.remedy else "ok", finding.subject, finding.detail))
        if finding.remedy:
            rows.append(("", "", f"Remedy: {finding.remedy}"))
    show(table(rows))
    return 1 if any(finding.remedy for finding in findings) else 0
