from command_line import run_command as run_command
