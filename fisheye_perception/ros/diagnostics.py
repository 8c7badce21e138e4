"""Faults to and from /diagnostics, as the values `fault.<index>.<field>`."""

from dataclasses import asdict
from itertools import count

from diagnostic_msgs.msg import DiagnosticStatus, KeyValue

from fisheye_perception.faults import Fault, FaultCode

TOPIC = "/diagnostics"


def make_status(faults: list[Fault], has_failed: bool, counts: dict[str, int]) -> DiagnosticStatus:
    """Return a node's status. During a pause, missing input is neither a fault nor a failure."""
    if pause_faults := [fault for fault in faults if fault.code is FaultCode.PAUSED]:
        faults = pause_faults[:1]
        has_failed = False
    level = DiagnosticStatus.WARN if faults else DiagnosticStatus.OK
    values = counts | {
        f"fault.{index}.{field}": value
        for index, fault in enumerate(faults)
        for field, value in asdict(fault).items()
        if value
    }
    return DiagnosticStatus(
        level=DiagnosticStatus.ERROR if has_failed else level,
        message=". ".join(map(str, faults)) or "ok",
        values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
    )


def faults_from_status(status: DiagnosticStatus) -> list[Fault]:
    """Return the faults of a status, without those whose code this release does not know."""
    values = {value.key: value.value for value in status.values}
    faults = []
    for prefix in (f"fault.{index}." for index in count()):
        if (code := values.get(prefix + "code")) is None:
            break
        if code in FaultCode:
            texts = {field: values.get(prefix + field, "") for field in ("message", "detail")}
            faults.append(Fault(FaultCode(code), camera=values.get(prefix + "camera"), **texts))
    return faults
