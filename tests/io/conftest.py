from command_line import run_command as run_command
from command_line import run_fit as run_fit
