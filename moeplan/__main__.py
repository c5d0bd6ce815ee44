"""The `moeplan` command. Ctrl-C is taken care of first, since importing the rest takes a while."""

from moeplan.interrupts import end_on_ctrl_c


def run() -> None:
    end_on_ctrl_c()
    from moeplan.cli import main

    main()


if __name__ == "__main__":
    run()
