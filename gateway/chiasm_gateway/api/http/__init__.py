"""What every HTTP dialect shares: routes, guards, pages and the life of one exchange."""
