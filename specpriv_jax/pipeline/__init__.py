"""Plans and runs the stages that the asked-for releases need."""
