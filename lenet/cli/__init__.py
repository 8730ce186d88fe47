"""What only the command lines need: options, the terminal, exit statuses and process-wide tuning."""
