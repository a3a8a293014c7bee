"""A rank process. The front starts it, with a `RankConfig` in JSON as its argument."""

import signal
import sys

import msgspec

from chiasm.core.errors import FatalError
from chiasm.runtime.process import exiting, set_up_process
from chiasm_llm.messages import Failed, RankConfig
from chiasm_llm.rank.link import Link


def main() -> None:
    config = msgspec.json.decode(sys.argv[1], type=RankConfig)
    set_up_process(f"chiasm-rank-{config.rank}", config.common)
    # A signal to the whole process group is for the front, which needs its ranks while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    link = Link(config.link_fd)
    with exiting():
        try:
            # It imports torch, which must come after `set_up_process` has set up OpenMP.
            from chiasm_llm.rank.startup import run_rank

            run_rank(config, link)
        except FatalError as error:
            link.send(Failed(str(error)))
        except Exception as error:
            summary = str(error).strip().partition("\n")[0]
            link.send(Failed(f"Rank {config.rank} failed: {type(error).__name__}: {summary}"))
            raise


if __name__ == "__main__":
    main()
