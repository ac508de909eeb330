"""The trading loop, and the stages by which it trades an account per symbol or one portfolio."""
