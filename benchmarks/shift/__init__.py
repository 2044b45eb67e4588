"""Detecting a shift, flagging odd rows and adapting, beside their peers."""
