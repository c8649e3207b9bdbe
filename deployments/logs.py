"""Sends WarmKV's log lines to a replica's stderr, which Ray keeps and shows."""

import logging
import sys


def show_logs() -> None:
    handler = logging.StreamHandler(sys.__stderr__)  # Serve may have redirected sys.stderr
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s"))
    logger = logging.getLogger("warmkv")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
