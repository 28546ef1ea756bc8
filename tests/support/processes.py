"""Forked processes, which are at work at once."""

import multiprocessing

FORK = multiprocessing.get_context("fork")


def start(target, *arguments):
    process = FORK.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def exit_codes(processes):
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]
