def log(user_str):
    print(user_str)
