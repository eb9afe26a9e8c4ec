"""The service that marks a Prefect run Crashed if its process is killed, or its terminal closes."""

import os

lazy import prefect
lazy from prefect.states import Crashed

from commonsight.execution.services import ParentConnection


def main() -> None:
    """Run as a service, whose argument is the flow run's id. Prefect is imported only if the parent dies."""
    parent = ParentConnection()
    run_id = parent.arguments
    if not parent.wait_for_stop():
        with prefect.get_client(sync_client=True) as client:
            state = client.read_flow_run(run_id).state
            if not (state and state.is_final()):
                message = "Its process was killed, or its terminal was closed."
                client.set_flow_run_state(run_id, Crashed(message=message), force=True)
    os._exit(0)


if __name__ == "__main__":
    main()
